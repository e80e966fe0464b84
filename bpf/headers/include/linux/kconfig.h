/* This tree stands in for the kernel's headers, of which bcc itself needs only these few lines.
 * The layouts of kernel structures come from BTF instead: see OFFSET in common.c. */
#define CONFIG_BPF_SYSCALL 1
