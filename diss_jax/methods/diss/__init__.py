"""DISS, domain-independent self-supervised learning (Liu et al., 2022), and its three baselines.

    In the paper                          Module
    Figure 3: networks E, S, C and R      diss_jax.models.diss
    Table 1: SL, RSS, NRSS and DISS       variants
    Figure 2: the jigsaw puzzle           jigsaw
    Equations 5 to 7, and 10              losses
    Algorithm 1, equations 1 to 4         pretext
    Algorithm 2, equations 8 and 9        regression
    Equations 12 to 17, Figure 6          domain_probes

`stages` gives both algorithms their batches, and `method` runs one after the other.
"""
