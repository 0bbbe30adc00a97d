"""The launcher's side of keeping the project's code alike on all hosts.

With `--sync`, `snapshot.py` reads the code and `upload.py` sends it. Without, `drift.py` warns where it differs. The
hosts' side is `node/sync/`.
"""
