"""`adopt`: one observed run of a module → a graph → the planner → an optimizer."""
