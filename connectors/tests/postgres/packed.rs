//! The packed wire format is exact even for values that imitate its marks.

use crate::support::{Db, assert_has};

#[tokio::test(flavor = "multi_thread")]
async fn values_that_look_like_marks_or_are_too_long_arrive_unchanged() {
    let Some(db) = Db::postgres("lookalikes").await else { return };
    for (odd_row, every) in [
        ("x'a5c3f197'::int, x'01000000'::int, 0, 'a'", 3001),
        ("x'0000a5c3'::int, x'f1970000'::int, 0, 'a'", 3001),
        ("0, 0, x'a5c3f19701000000'::bigint, 'a'", 3001),
        ("0, 0, 0, chr(2)", 3001),
        ("0, 0, 0, 'a' || chr(1) || 'b'", 3001),
        ("0, 0, 0, repeat('long', 5000)", 3001),
        // So common that the scan gives packing up.
        ("0, 0, 0, chr(1)", 97),
    ] {
        db.server(&format!(
            "DROP TABLE IF EXISTS t;
             CREATE TABLE t (a int, b int, c bigint, s text, d numeric(9, 2)) WITH (fillfactor = 10);
             INSERT INTO t SELECT v.*, nullif(n % 13, 0) / 4.0 FROM generate_series(1, 6000) n, LATERAL (
                 SELECT nullif(-n % 7, 0), nullif(-n % 5, 0), nullif(n % 3, 0)::bigint, repeat('é', nullif(n % 4, 3))
                 WHERE n % {every} > 0
                 UNION ALL SELECT {odd_row} WHERE n % {every} = 0) v;
             ANALYZE t"
        ))
        .await;
        db.table("t", "partitions 2, max_connections 1").await;
        let mut expected = db.server("SELECT * FROM t").await;
        expected.sort();
        let (rows, plan) = db.rows_and_plan("SELECT * FROM t").await;
        assert_has(&plan, &["wire=packed"]);
        assert!(rows == expected, "{odd_row}");
    }
}
