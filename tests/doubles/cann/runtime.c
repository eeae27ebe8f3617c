/* Enough of CANN's runtime for the real torch_npu to load. Memory is the host's, and no operator computes. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NO_CONTEXT = 107002, CARDS = 2 };
static __thread int device = -1; /* As in CANN, each thread has its own. */
static char contexts[CARDS];

int aclrtGetDeviceCount(uint32_t *count) { *count = CARDS; return 0; }
int aclrtSetDevice(int index) { device = index; return 0; }
int aclrtGetDevice(int *index) { *index = device; return device < 0 ? NO_CONTEXT : 0; }
const char *aclrtGetSocName(void) { return getenv("CARD_NAME") ? getenv("CARD_NAME") : "Ascend910B3"; }
int aclrtGetCurrentContext(void **context) { *context = contexts + (device < 0 ? 0 : device); return 0; }
int aclrtSetCurrentContext(char *context) { device = context - contexts; return 0; }
int aclrtCreateStream(void **stream) { *stream = malloc(1); return 0; }
int aclrtCreateStreamWithConfig(void **stream) { return aclrtCreateStream(stream); }
int aclrtMalloc(void **memory, size_t size) { return posix_memalign(memory, 512, size); }
int aclrtMallocAlign32(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHost(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtFree(void *memory) { free(memory); return 0; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size) { memmove(to, from, size); return 0; }
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) { return aclrtMemcpy(to, room, from, size); }
int aclrtGetMemInfo(int kind, size_t *unused, size_t *total) { *unused = *total = (size_t)32 << 30; return 0; }
