"""The experts' products on Hopper, in Gluon. As in the dense layers, two warpgroups multiply and a third stores."""
