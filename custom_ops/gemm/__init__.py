"""Matrix products, dense and quantised."""
