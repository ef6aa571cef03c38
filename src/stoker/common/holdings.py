def Holdings(holders, everything, most):
    from stoker.mapping.holdings import Holdings
    return Holdings(holders, everything=everything)
