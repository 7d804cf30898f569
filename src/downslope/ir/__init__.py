"""Elementwise maths as a graph, and how a rule is traced into one."""
