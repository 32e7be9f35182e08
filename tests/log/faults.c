/* Preloaded into a Python process: counts syncs, fails I/O on request, and calls back inside a checkpoint. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/types.h>

int syncs, sync_errno, write_errno;
void (*on_next_unmap)(void);

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FAIL_WITH(code) if (code) return errno = code, -1

int fsync(int file) { syncs++; FAIL_WITH(sync_errno); return REAL(fsync)(file); }
int fdatasync(int file) { syncs++; FAIL_WITH(sync_errno); return REAL(fdatasync)(file); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    FAIL_WITH(write_errno);
    return REAL(pwrite64)(file, bytes, count, offset);
}

int munmap(void *address, size_t length) {
    void (*callback)(void) = on_next_unmap;
    on_next_unmap = 0;
    if (callback) callback();
    return REAL(munmap)(address, length);
}
