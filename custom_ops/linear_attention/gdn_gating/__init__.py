"""The projections that give a gated delta net its decay and its write strength."""
