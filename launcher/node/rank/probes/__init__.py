"""The *probes*, which look at a rank's weights, losses and batches, so that launch can tell training that is wrong.

`attaching.py` hooks them into torch. They run on the script's main thread, and each tells what it has seen as an
*observation*, in a shape of wire/observations.py. The rules that judge those are in the launcher's diagnosis/findings/.

A probe changes nothing: it makes no collective, draws no random number, adds nothing to a compiled graph, starts no
kernel and never waits for the GPU, unless `launch profile` asks. One that raises is turned off. This package is loaded
only once torch is.
"""
