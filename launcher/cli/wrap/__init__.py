"""`launch wrap`, which runs a command once and replaces each torchrun, deepspeed or accelerate that it starts.

command.py reads the command line, and environment.py sets the variables through which node/wrapped/ gets into the
command's programs. keeper.py runs the command and ends all that it leaves. stand_in.py is the launch that replaces one
launcher.
"""
