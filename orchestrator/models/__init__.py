"""Model families, and the methods, objectives and encoders that they train with.

Finding a family and reading its sizes imports neither torch nor diffusers, so a wrong job fails at once.
"""
