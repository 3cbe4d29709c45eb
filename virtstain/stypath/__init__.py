"""StyPath (Cicalese et al. 2020): style transfer as augmentation, and the experiment that tests it."""
