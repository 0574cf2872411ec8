"""The kernels' loops, in Triton. They are imported only when a program for a card is lowered.

A kernel takes pointers to its operands, then to its results, and then its sizes as constants. One
program works on a tile that is `TALL` by `WIDE`, in float32.
"""
