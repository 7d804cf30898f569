"""What `monitor` keeps of a run: each tensor's norms, their history, spikes and the heat map."""
