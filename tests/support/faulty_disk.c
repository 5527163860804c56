/* Preloaded into a process, this counts its writes and syncs, and fails the ones that it is told to. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

int operations, unsynced_writes, first_failure, last_failure;

static int fails(void) {
    int number = ++operations;
    if (number < first_failure || number > last_failure) return 0;
    errno = EIO;
    return 1;
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    ssize_t (*real)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    if (fails()) return -1;
    unsynced_writes++;
    return real(file, data, size, offset);
}

static int synced(const char *name, int file) {
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    if (fails()) return -1;
    unsynced_writes = 0;
    return real(file);
}

int fsync(int file) { return synced("fsync", file); }
int fdatasync(int file) { return synced("fdatasync", file); }
