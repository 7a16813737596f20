"""Videos of scored episodes. An episode repeats exactly, so it is played again instead of being recorded."""
