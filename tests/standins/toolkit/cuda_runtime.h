// Only the types of the runtime are needed.
#include <driver_types.h>
