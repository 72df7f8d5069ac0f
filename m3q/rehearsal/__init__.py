"""`m3q quantize --rehearse`: the whole path on the first layers, and a forecast for all of them."""
