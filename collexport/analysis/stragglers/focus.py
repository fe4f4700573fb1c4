from collexport.analysis.stragglers.detector import Focus as Focus
