class Model {
  inputs = FACTS.inputs.map(describe);
  outputs = FACTS.outputs.map(describe);
  #own;
  #run;

  constructor(exports) {
    const own = (this.#own = new Instance(exports));
    own.place((port) => port.elements);
    own.init();
    const addresses = [...own.inputs, ...own.outputs].map((port) => port.view.byteOffset);
    this.#run = exports.run.bind(null, own.memory, ...addresses);
  }

  run(feeds, results) {
    const { inputs, outputs } = this.#own;
    for (let i = 0; i < inputs.length; i++) {
      const array = inputs[i].find(feeds, true);
      if (array.length !== inputs[i].elements) inputs[i].refuse(array, inputs[i].elements);
      inputs[i].view.set(array);
    }
    for (let i = 0; results && i < outputs.length; i++) {
      const array = outputs[i].find(results, false);
      if (array.length !== outputs[i].elements) outputs[i].refuse(array, outputs[i].elements);
    }
    check(this.#run());
    if (!results) return Object.fromEntries(outputs.map((y) => [y.name, y.view.slice()]));
    for (let i = 0; i < outputs.length; i++) results[outputs[i].name].set(outputs[i].view);
    return results;
  }

  seed(seed) {
    check(this.#own.exports.seed?.(this.#own.memory, BigInt(seed)) ?? 0);
  }
}
