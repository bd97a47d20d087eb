//! The tests of `cairnflow-stores`. Those on S3 and HDFS need the servers of `scripts/servers`.

mod backends;
mod checkpoints;
mod local;
mod locations;
mod models;
mod openlineage;
mod s3;
mod support;
mod webhdfs;
mod webhdfs_faults;
