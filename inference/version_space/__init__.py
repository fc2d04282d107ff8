"""The weights that classify every training pattern correctly: draws and volumes."""
