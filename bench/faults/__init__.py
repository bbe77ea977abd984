"""Injects faults into the real `trainer` from outside, and measures what it does about them."""
