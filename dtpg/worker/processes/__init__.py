"""Runs activities in child processes. pool.py is the worker's side, and child.py the child's."""
