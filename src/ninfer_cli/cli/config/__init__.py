"""Config files, launch profiles, and NInfer's other flags."""
