"""Code that serves the models of one library, with a folder for each library.

No library is imported until a model that came from it is at hand.
"""
