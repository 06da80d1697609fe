"""Model families. A family is one file here, plus a line in `catalog`.

Finding a family and reading its sizes imports neither torch nor diffusers, so a faulty job fails at once.
"""
