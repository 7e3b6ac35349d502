"""From the syntax tree to the IR: names, params, module calls, shapes and labels."""
