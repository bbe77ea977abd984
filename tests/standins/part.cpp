// A file that only has to be there: NVRTC's built-ins, and each of cuDNN's sub-libraries.
