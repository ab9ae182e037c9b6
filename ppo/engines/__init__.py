"""The arithmetic of acting and updating. The compiled engine's modules import no torch."""
