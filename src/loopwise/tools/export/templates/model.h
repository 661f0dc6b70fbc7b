/* Computes the outputs from the inputs. No output may overlap another array: to feed a state
 * back, alternate between two arrays, or export the model as a stream. */
int ${prefix}_run(
    $run);
