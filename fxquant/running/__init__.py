"""Runs the data through a student and its teacher."""
