/* An emulated board starts from the two words at address 0, and its larger memory lies elsewhere. */
extern char __stack[], _start[];
__attribute__((section(".boot"))) char *const boot[] = {__stack, _start};
