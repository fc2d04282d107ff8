from ppmodels.inversion.least_squares import fit_hidden_layer as fit_hidden_layer
from ppmodels.inversion.least_squares import fit_output_layer as fit_output_layer
from ppmodels.inversion.least_squares import webb_lowe as webb_lowe
