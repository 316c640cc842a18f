"""One scorer per readout: by the logit of an option's label, or by the likelihood of the option's name."""
