"""The parts of a transformer. Each holds one rank's weights, and has its forward pass.

A mixer lets a row see the rows before it: attention, latent attention or a delta net. Mixers and
MLPs replace `hidden` with their result, summed over the ranks. In the shapes that stand beside
the code, heads and inner sizes are one rank's share.
"""
