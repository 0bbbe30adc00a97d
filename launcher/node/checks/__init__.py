"""What an agent finds out about its node before any rank starts: the environment, the GPUs, and their health.

`survey.py` leads these checks, and their results go to the controller.
"""
