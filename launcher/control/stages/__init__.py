"""The stages of a job, such as checking, preparing, training and stopping.

Each is made of generators, which put questions to the hosts through an `Exchange` and yield until the answers are in.
"""
