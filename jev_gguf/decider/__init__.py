"""The public `Decider` class, and its adapters for Python values and images."""
