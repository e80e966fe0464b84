/* bcc picks helper names by version. Claim the oldest kernel that memtrace runs on. */
#define KERNEL_VERSION(major, minor, patch) (((major) << 16) + ((minor) << 8) + (patch))
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 12, 0)
