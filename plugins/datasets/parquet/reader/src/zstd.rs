//! Pages in Zstandard, for which the parquet crate would need a C library.

use std::io::Read;

use bytes::Bytes;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use ruzstd::decoding::StreamingDecoder;

pub struct Inflating<P> {
    /// They come as they are stored.
    pub pages: P,
    /// What the whole column claims to inflate to.
    pub most: u64,
}

impl<P> Inflating<P> {
    /// The first `plain` bytes are not compressed.
    fn inflate(&self, page: &mut Bytes, plain: usize) -> Result<()> {
        let damaged = |why: &dyn std::fmt::Display| {
            ParquetError::General(format!("a page is damaged: {why}"))
        };
        let (levels, mut frames) =
            page.split_at_checked(plain).ok_or_else(|| damaged(&"it is too short"))?;
        let mut inflated = levels.to_vec();
        while !frames.is_empty() {
            let frame = StreamingDecoder::new(&mut frames).map_err(|error| damaged(&error))?;
            frame.take(self.most + 1).read_to_end(&mut inflated)?;
            if inflated.len() as u64 > self.most {
                return Err(damaged(&"it inflates to more than its column"));
            }
        }
        *page = inflated.into();
        Ok(())
    }
}

impl<P: PageReader> PageReader for Inflating<P> {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let mut page = self.pages.get_next_page()?;
        match &mut page {
            Some(Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. }) => {
                self.inflate(buf, 0)?
            }
            Some(Page::DataPageV2 {
                buf,
                is_compressed: true,
                def_levels_byte_len,
                rep_levels_byte_len,
                ..
            }) => {
                self.inflate(
                    buf,
                    def_levels_byte_len.saturating_add(*rep_levels_byte_len) as usize,
                )?;
            }
            _ => {}
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

impl<P: PageReader> Iterator for Inflating<P> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}
