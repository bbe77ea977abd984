//! A sample for each row of Parquet files.

use trainer_data::Maskable;
use trainer_data::features::Encoded;
use trainer_data::table::Table;
use trainer_parquet::Parquet;
use trainer_sdk::prelude::*;

dataset!(Maskable<Encoded<Table<Parquet>>>);
