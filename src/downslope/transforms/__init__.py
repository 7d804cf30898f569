"""Maths that serves every algorithm. Each transform is traced into the kernel of the rule."""
