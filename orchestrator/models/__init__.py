"""Model families, and what trains on them. A family is one file in `families`, plus a line in `catalog`.

Finding a family and reading its sizes imports neither torch nor diffusers, so a faulty job fails at once.
"""
