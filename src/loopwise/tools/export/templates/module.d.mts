// $stamp. TypeScript looks here for the types of $prefix.mjs.
export * from "./$prefix.js";
