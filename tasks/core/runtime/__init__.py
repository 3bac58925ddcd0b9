"""What a process offers: its cores, memory, devices, number settings and imports."""
