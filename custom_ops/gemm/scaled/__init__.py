"""GEMMs of FP8 and int8 codes with scales by tensor, by row or by block."""
