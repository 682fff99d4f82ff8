# A change of settings against the unchanged model: python run.py challenge THIS_FILE --quick
model.norm_position: sandwich
