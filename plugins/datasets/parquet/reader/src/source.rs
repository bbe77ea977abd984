//! A file of the host's, in the shapes that the parquet crate reads from.

use std::io::{Seek, SeekFrom};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length, RowGroupReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use trainer_sdk::host::{self, File, files};

use crate::zstd::Inflating;

#[derive(Clone)]
pub struct Source {
    path: String,
    size: u64,
}

impl Source {
    pub fn open(path: &str) -> trainer_sdk::Result<Self> {
        Ok(Self { path: path.to_owned(), size: File::open(path)?.size() })
    }

    pub fn row_group<'a>(&self, metadata: &'a RowGroupMetaData) -> RowGroup<'a> {
        RowGroup { source: self.clone().into(), metadata }
    }
}

fn failed(error: trainer_sdk::Error) -> ParquetError {
    ParquetError::General(error.message)
}

impl Length for Source {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Source {
    type T = File;

    fn get_read(&self, start: u64) -> Result<File> {
        let mut file = File::open(&self.path).map_err(failed)?;
        file.seek(SeekFrom::Start(start))?;
        Ok(file)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        host::progress();
        files::read_at(&self.path, start, length).map(Bytes::from).map_err(failed)
    }
}

pub struct RowGroup<'a> {
    source: Arc<Source>,
    metadata: &'a RowGroupMetaData,
}

impl RowGroupReader for RowGroup<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, nth: usize) -> Result<Box<dyn PageReader>> {
        let (column, rows) = (self.metadata.column(nth), self.metadata.num_rows().try_into()?);
        // Some writers give 0 for "no dictionary", where the file's magic number is.
        let dictionary = column.dictionary_page_offset().filter(|&offset| offset > 0);
        let column =
            &column.clone().into_builder().set_dictionary_page_offset(dictionary).build()?;
        let pages = |column| SerializedPageReader::new(self.source.clone(), column, rows, None);
        if !matches!(column.compression(), Compression::ZSTD(_)) {
            return Ok(Box::new(pages(column)?));
        }
        let as_stored =
            column.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        Ok(Box::new(Inflating {
            pages: pages(&as_stored)?,
            most: column.uncompressed_size().try_into()?,
        }))
    }

    fn get_column_bloom_filter(&self, _nth: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}
