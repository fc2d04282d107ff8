from ppmodels.distributions.linear.filter import LinearFilter as LinearFilter
