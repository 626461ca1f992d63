"""The data every other folder shares: graphs, kernels and plans, and the interpreter that defines their meaning."""
