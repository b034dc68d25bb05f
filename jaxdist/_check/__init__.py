"""`jaxdist check`: whether the devices, the kernels, the links and the plans work on this machine or job."""
