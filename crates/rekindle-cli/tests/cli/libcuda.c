/* Stands in for the CUDA 13.0 driver: one GPU, unless the environment says otherwise. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int cuInit(unsigned flags) {
    sleep(setting("INIT_SECONDS", 0));
    return setting("INIT_RESULT", 0);
}

int cuDriverGetVersion(int *version) { *version = setting("DRIVER_CUDA", 13000); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("DEVICES", 1); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80ul << 30; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 70ul << 30; *total = 79ul << 30; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return 0; }
int cuCtxPopCurrent_v2(void **context) { return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = setting("CAPABILITY", 90);
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return device == setting("BAD_DEVICE", -1) ? 214 : 0;
}
